from octfl.federation.protocol.messages import Model  # noqa: F401  MOVING
from octfl.federation.server.central_test import check_test_classes  # noqa: F401

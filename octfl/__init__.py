"""Federated learning on retinal OCT when the labels can't all be trusted.

The names in `__all__`, here and in `octfl.extend`, are the public interface. Every other submodule is private, and
may change in any release.
"""

import lazy_loader

from octfl.common.startup import importing

# `__init__.pyi` lists the names. Each is imported on first use, since PyTorch takes seconds to load.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = importing()(_load)

format: 1
method: fedgrc

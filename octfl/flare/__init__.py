"""Controller, executor, jobs, provisioning and POC mode: the only code that imports NVFlare."""

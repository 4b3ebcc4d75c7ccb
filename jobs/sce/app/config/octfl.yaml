format: 1
method: sce

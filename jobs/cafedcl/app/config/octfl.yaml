format: 1
method: cafedcl

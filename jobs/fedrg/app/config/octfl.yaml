format: 1
method: fedrg

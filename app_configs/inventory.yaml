format: 2
method: inventory
definition:
  class: octfl.methods.inventory.server:Inventory
  settings: octfl.methods.inventory.settings:InventorySettings
  description: >-
    Lists each site's classes, counts and devices, and drafts a class_map. Trains nothing.

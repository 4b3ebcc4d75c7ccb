"""Statistics that add up over sites, and the measures and intervals made from them."""

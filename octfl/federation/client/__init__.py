"""A site's side: the runtime that answers requests, and the gate that its replies pass."""

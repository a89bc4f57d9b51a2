"""Images, the store, and the ways to make a container of them."""

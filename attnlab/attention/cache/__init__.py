"""Keys and values kept from earlier tokens, and attention over them."""

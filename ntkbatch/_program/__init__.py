"""The operations that a network lowers to, and what every backend knows about them."""

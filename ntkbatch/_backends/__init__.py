"""What runs a program: one folder for each backend, and the choice between them."""

"""Reading jaxprs: what their equations do to the examples."""

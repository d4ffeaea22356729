"""The admin port: everything that inspects or changes the router."""

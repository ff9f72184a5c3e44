"""The hecopipe.v1 protocol: .proto files and the stubs that scripts/stubs makes of them."""

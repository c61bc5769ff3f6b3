"""One module per communication library. Control messages always use Gloo."""

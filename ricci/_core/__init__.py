"""The compiled launch layer. Each folder imports only from those before it: device, memory, launch."""

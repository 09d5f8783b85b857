"""What gradsift needs from Dynamo, and what an extra pass through a compiled model needs."""

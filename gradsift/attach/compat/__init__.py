"""Every patch of torch and every private symbol that gradsift relies on."""

"""What a policy would save in time, and what it would cost in learning."""

"""Reading gin files, binding them, and tracing mistakes to their lines."""

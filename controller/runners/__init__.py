"""What the Controller asks of Orbit trainers and evaluators, and how it records their work."""

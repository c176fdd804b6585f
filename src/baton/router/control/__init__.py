"""What operators and trainers change: pauses, drains, weights and adapters."""

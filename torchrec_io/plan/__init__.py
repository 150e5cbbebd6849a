"""Which samples come next: order, sharding, the shuffle buffer, saved state. No torch."""

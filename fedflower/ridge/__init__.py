"""A head in closed form on frozen features, from sums that clients add up. It does not need torch."""

"""A head in closed form on frozen features, from sums that clients add up. It needs only numpy."""

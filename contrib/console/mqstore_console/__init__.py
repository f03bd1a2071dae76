"""A web console for one operator of mqstore. It uses only the documented SQL."""

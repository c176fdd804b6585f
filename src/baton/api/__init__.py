"""HTTP routes and their schemas. `endpoint` says what a route is, `app` serves a list of them."""

"""The routes of a request, their credentials, and the state that requests to them share."""

"""The values that cross processes: requests, events, commands and errors. No logic lives here."""

"""The servers that a router knows: their handles, their health, and how they come and go."""

"""`kvroute doctor`: checks a fleet end to end, and names the fix for each fault."""

"""`kvroute up`: the replicas and the router of one box, supervised."""

"""The replicas: who they are, what they serve and whether they are well."""

"""`cache_aware`: the policy that decides where and when each job runs."""

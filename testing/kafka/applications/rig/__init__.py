"""What the checks share: processes, clusters, Java programs and a client."""

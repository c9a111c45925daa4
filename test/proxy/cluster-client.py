"""Uses the proxy as a cluster, and prints what it reads."""
import json
import sys

from redis.cluster import RedisCluster

client = RedisCluster(host=sys.argv[1], port=int(sys.argv[2]), decode_responses=True, read_from_replicas=True)
client.hset("big", "python", "x")
counts = client.pipeline().incr("a").incr("b").incr("c").execute()
ports = [node.port for node in client.get_nodes()]
print(json.dumps([ports, client.hget("big", "f1"), counts, sorted(client.scan_iter())]))

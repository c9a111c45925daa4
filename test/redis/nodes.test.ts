import assert from 'node:assert/strict';
import { connectionOf } from '../../src/adapters/connection-of';
import { primaries } from '../../src/redis/nodes';
import { withDeadline } from '../../src/waiting';
import { suite } from '../support/suite';

suite('the nodes of a cluster', (test) => {
  test.cluster('a node that hangs is passed over when the primaries are listed', async (deployment) => {
    const client = deployment.connect();
    await client.ping();
    const hanging = deployment.servers[2]!.process;
    hanging.kill('SIGSTOP');
    try {
      // Each listing starts at a random node, so some of these start at the one that hangs.
      const listings = Array.from({ length: 50 }, () => primaries(connectionOf(client)));
      const lists = await withDeadline(Promise.all(listings), 30_000, () => new Error('A listing hangs'));
      assert.deepEqual(new Set(lists.map((list) => list.length)), new Set([3]));
    } finally {
      hanging.kill('SIGCONT');
    }
  });
});

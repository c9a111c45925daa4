import assert from 'node:assert/strict';
import { abortMove, cleanupKey } from '../../src';
import { digest, fillHash, heldSplit, rejects, sourceKeys, split } from '../support/data';
import { suite } from '../support/suite';

suite('per-field TTLs', (test) => {
  for (const server of ['Redis 8', 'Valkey 9'] as const) {
    test.newer(server, 'they are refused, and only on their own key', async (deployment) => {
      const { redis } = deployment;
      await Promise.all([fillHash(redis, 'h', 3000), fillHash(redis, 'other', 3000)]);
      await redis.call('HEXPIRE', 'h', 1000, 'FIELDS', 1, 'f2999');
      const before = await digest(deployment);
      await rejects(split(redis, 'h', 4), 'MOVE_REFUSED', /per-field TTLs/);
      assert.deepEqual(await digest(deployment), before);

      await redis.call('HPERSIST', 'h', 'FIELDS', 1, 'f2999');
      for (const together of [true, false]) {
        const runner = await heldSplit(deployment, 'h', 4, { together });
        const [source] = await sourceKeys(deployment, 'h');
        assert.deepEqual(await redis.call('HEXPIRE', source!, 1000, 'FIELDS', 1, 'f5'), [1]);
        await rejects(runner.finish(), 'MOVE_STOPPED', /per-field TTLs/);
        assert.equal((await split(redis, 'other', 4, { together })).shards, 4);

        // An abort gives the key back whole, with that TTL.
        await abortMove(redis, 'h');
        assert.deepEqual(
          [await redis.hlen('h'), await redis.call('HPERSIST', 'h', 'FIELDS', 1, 'f5')],
          [3000, [1]],
        );
        await cleanupKey(redis, 'h');
      }
    });
  }
});

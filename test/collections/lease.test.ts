import assert from 'node:assert/strict';
import { ShardedHash } from '../../src';
import { LEASE_MS } from '../../src/collections/layout-cache';
import { fields } from '../support/data';
import { imitate } from '../support/imitation';
import { suite } from '../support/suite';
import { timePasses, until } from '../support/wait';

const SLOW_MS = 250;

suite('a cached layout', (test) => {
  test.both('it is not used for a key that has ended, however slow the reload is', async (deployment) => {
    const { redis } = deployment;
    const idle = deployment.connect();
    const [deleted, expired] = ['deleted', 'expired'].map((key) => new ShardedHash(idle, key, { shards: 4 }));
    for (const hash of [deleted!, expired!]) await Promise.all([hash.hset(fields(50)), hash.expire(50)]);
    await Promise.all([redis.del('deleted'), redis.pexpire('expired', 1), timePasses(LEASE_MS)]);

    await deployment.onPrimaries((admin) => admin.call('CLIENT', 'PAUSE', SLOW_MS));
    const replies = [deleted!, expired!].map((hash) =>
      Promise.all([hash.hget('f1'), hash.hset('f2', 'new')]),
    );
    assert.deepEqual(await Promise.all(replies), Array(2).fill([null, 1]));
    for (const key of ['deleted', 'expired'])
      assert.deepEqual(await new ShardedHash(redis, key).hgetall(), { f2: 'new' });
  });

  test.standalone('a refresh that fails does not renew it', async (deployment) => {
    const { redis, site } = deployment;
    await new ShardedHash(redis, 'h', { shards: 4 }).hset(fields(50));
    let isFailing = false;
    const rule = ([name]: string[]) => isFailing && name === 'EVAL' && { error: 'ERR out of order' };
    await imitate(site.ports[0]!, rule, async (port) => {
      const hash = new ShardedHash(deployment.connect({ port }), 'h');
      assert.equal(await hash.hget('f1'), 'v1');
      isFailing = true;
      await redis.del('h');
      const fails = () =>
        hash.hget('f1').then(
          () => false,
          (error) => /out of order/.test(error.message),
        );
      await until('the old value is no longer served', fails, 3 * LEASE_MS);
    });
  });

  test.standalone('a server that is slower than the lease still gets the call', async (deployment) => {
    const { redis, site } = deployment;
    await new ShardedHash(redis, 'h', { shards: 4 }).hset(fields(50));
    const rule = ([name]: string[]) => name === 'EVAL' && { delayMs: LEASE_MS + 50 };
    await imitate(site.ports[0]!, rule, async (port) => {
      assert.equal(await new ShardedHash(deployment.connect({ port }), 'h').hget('f1'), 'v1');
    });
  });
});

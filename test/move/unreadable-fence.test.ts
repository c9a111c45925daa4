import assert from 'node:assert/strict';
import { diagnoseKey, repairKey } from '../../src';
import { StoredKey } from '../../src/layout/stored-key';
import { fillHash, rejects, split } from '../support/data';
import { suite } from '../support/suite';

suite('repair of a key whose fence is not readable', (test) => {
  test.standalone(
    'with no manifest either, it is damaged beyond repair, and left as it is',
    async ({ redis }) => {
      await fillHash(redis, 'h', 10);
      await split(redis, 'h', 2);
      const cutShort = (await redis.get('h'))!.slice(0, -10);
      await redis.set('h', cutShort);
      await redis.del(StoredKey.of(redis, 'h').names.manifest);

      await rejects(diagnoseKey(redis, 'h'), 'LAYOUT_DAMAGED', /no readable manifest left/);
      await rejects(repairKey(redis, 'h'), 'LAYOUT_DAMAGED', /no readable manifest left/);
      assert.equal(await redis.get('h'), cutShort);
    },
  );
});

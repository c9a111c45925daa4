import { assertCurrent } from '../collections/checks';
import { runAlone } from '../commands/atomic';
import { prepare } from '../commands/table';
import { KEY_FENCE } from '../layout/manifest-scripts';
import type { Layout } from '../layout/stored-key';
import type { Bytes } from '../redis/bytes';
import { outlastingSlotMigration } from '../redis/connection';
import { allEnded, fanOutOver } from '../redis/fan-out';
import { defineScript } from '../redis/script';
import type { Relay, Request } from '../redis/transport';
import { assertNoFence } from './guards';
import type { Places } from './job-task';
import type { Session } from './session';

// WATCH on a key whose shards are together covers its fence and, at rest, its shards. During a move in place it covers
// only the fence, which every write then touches. So the steps of the move abort no transaction. A field that expires
// does not touch the fence, but it shortens the hash, so the length is compared before the EXEC.

/**
 * Bounds the work of one WATCH. Redis compares each new key with every key that the connection watches already, and
 * this many comparisons take it about a millisecond.
 */
const COMPARISONS_AT_ONCE = 200_000;
const MOST_KEYS_AT_ONCE = 500;

function shardsToWatch({ key, manifest }: Layout): Bytes[] {
  return manifest.phase === 'rest' ? key.names.dataKeys(manifest.home!) : [];
}

async function watchInBatches(relay: Relay<unknown>, shards: Bytes[]): Promise<void> {
  for (let watched = 0; watched < shards.length;) {
    const count = Math.min(MOST_KEYS_AT_ONCE, Math.ceil(COMPARISONS_AT_ONCE / (watched + 1)));
    const batch = shards.slice(watched, watched + count);
    await outlastingSlotMigration(() => relay.prepare('WATCH', batch, { key: batch[0] }).send());
    watched += count;
  }
}

/** Aborts every transaction that watches a sharded key.  KEYS: 1 the key.  Reply: nil. */
const touchFence = defineScript(
  'frees',
  KEY_FENCE,
  `if manifestInFence(KEYS[1]) then redis.call('SET', KEYS[1], redis.call('GET', KEYS[1]), 'KEEPTTL') end`,
);

async function watchForExpiries(
  { caller, watches }: Session<unknown>,
  { key, manifest }: Layout,
): Promise<void> {
  if (manifest.phase === 'rest' || !manifest.fieldTtls) return;
  const args = [key.name];
  // HLEN fails for a key that has been replaced. That is ignored, since the replacement has broken the WATCH already.
  const readLength = (): Promise<unknown> =>
    runAlone({ caller, name: 'HLEN', args, call: prepare(caller, 'HLEN', args) }).catch(() => undefined);
  const length = await readLength();
  watches.addLastStep(key.name, async () => {
    if ((await readLength()) !== length) await key.connection.run(touchFence, key.names.slot, args);
  });
}

/**
 * Runs a WATCH on keys of which some are sharded, and resolves to its reply. It rejects with a refusal if a key has
 * changed.
 */
export async function watchShards<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  places: Places,
  layouts: readonly Layout[],
): Promise<Raw> {
  const { relay, caller, watches } = session;
  const shards = layouts.flatMap(shardsToWatch);
  const plain = [...places.keys()].filter((key) => !places.get(key));
  // A later change of layout aborts the transaction, so the check need only come after the WATCH of the fences.
  const [reply] = await watches.begin([...places.keys()], () =>
    allEnded([
      request.send(),
      watchInBatches(relay, shards),
      fanOutOver(layouts, assertCurrent),
      assertNoFence(caller.connection, plain),
    ]),
  );
  await fanOutOver(layouts, (layout) => watchForExpiries(session, layout));
  return reply;
}

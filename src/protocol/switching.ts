import { createHash } from 'node:crypto';
import {
  type Common,
  type Generation,
  generationsWithData,
  type Horizon,
  lastFew,
  type Manifest,
  NO_HORIZON,
  onDeletion,
  PLAIN,
  type Remains,
  restsOnPlain,
  revise,
  type Switching,
  type Transfer,
} from '../layout/manifest';
import { type Layout, StoredKey, swapArgs } from '../layout/stored-key';
import { type Bytes, toBuffer, toBytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOut } from '../redis/fan-out';
import { Barrier } from './barrier';
import { beginRename, beginReplacement, endSwitch, transfer } from './lifecycle-scripts';
import { FENCE_MS } from './lua';
import { freeGenerations } from './transitions';

// Deleting, replacing and renaming a sharded key. Each starts with one swap, and anyone may finish it.

/** A write that comes later than this finds no gate, or no fence at the user's key, and is repeated. */
const DELETED_FENCE_MS = 60_000;
const TRANSFERRED_FENCE_MS = 3_600_000;

function endOf({ key }: Layout, generation: Generation): Transfer['from'] {
  return { key: toBuffer(key.name).toString('hex'), generation };
}

/** Its id follows from the old one's, so that a swap which a failover lost can be repeated. */
function successorOf({ id, shards }: Generation): Generation {
  return { id: createHash('sha1').update(id).digest('hex').slice(0, 12), shards, plain: false, gated: true };
}

function toBeApplied(horizon: Horizon, above = horizon): Horizon {
  return { ...horizon, number: Math.max(horizon.number, above.number) + 1, isApplied: false };
}

function deletion(manifest: Manifest): Common & Switching {
  const outgoing = generationsWithData(manifest);
  return revise(
    manifest,
    { phase: 'switching', outgoing, transfer: null, then: PLAIN },
    onDeletion(manifest),
  );
}

export function beginDeletion(layout: Layout): Promise<boolean> {
  return layout.key.swap(layout, deletion(layout.manifest));
}

/** Resolves to 1 if it began, 0 if the sharded key has changed, and -1 if the plain one has. */
export async function beginReplacing(layout: Layout, plainKey: Bytes): Promise<number> {
  const { key, manifest } = layout;
  return Number(
    await key.run(beginReplacement, swapArgs(layout, deletion(manifest)), [
      key.names.companion('incoming'),
      plainKey,
    ]),
  );
}

/** Gives a key at rest a new generation, without copying, which turns away every client that has the old one cached. */
export function beginRenewal(layout: Layout, home: Generation, unlessEmpty = false): Promise<boolean> {
  const { manifest } = layout;
  const next = successorOf(home);
  const transfer = { from: endOf(layout, home), to: endOf(layout, next) };
  const phase = {
    phase: 'switching',
    outgoing: [],
    transfer,
    then: { phase: 'rest', home: next },
    unlessEmpty,
  } as const;
  return layout.key.swap(
    layout,
    revise(manifest, phase, {
      horizon: toBeApplied(manifest.horizon),
      cleaned: lastFew(...manifest.cleaned, home),
    }),
  );
}

/** Renames a key at rest. With `comeback`, its old name then gets those remains, and is not free. */
export async function beginRenaming(
  from: Layout,
  home: Generation,
  to: Layout,
  { ifAbsent, comeback }: { ifAbsent: boolean; comeback?: Remains },
): Promise<boolean> {
  const { type, cache, horizon, retired } = from.manifest;
  const next = successorOf(home);
  const transfer = { from: endOf(from, home), to: endOf(to, next) };
  const leaving = revise(
    from.manifest,
    { phase: 'switching', outgoing: retired, transfer, then: comeback?.phase ?? PLAIN },
    { ...onDeletion(from.manifest), ...(comeback && onComeback(from.manifest, comeback)) },
  );
  const arriving = revise(
    to.manifest,
    {
      phase: 'switching',
      outgoing: generationsWithData(to.manifest),
      transfer,
      then: { phase: 'rest', home: next },
    },
    {
      ...onDeletion(to.manifest),
      type,
      cache,
      horizon: toBeApplied(horizon, to.manifest.horizon),
      lastShards: null,
    },
  );
  const args = [
    ...swapArgs(from, leaving),
    ...swapArgs(to, arriving),
    comeback?.deadline ?? -1,
    Number(ifAbsent),
  ];
  return Number(await from.key.run(beginRename, args, [to.key.name, to.key.names.manifest])) === 1;
}

/** What a manifest takes back with its remains. Their shards have a horizon one above the one that they had. */
export function onComeback(manifest: Common, { type, until }: Remains): Partial<Common> {
  const horizon = { ...NO_HORIZON, number: manifest.horizon.number + 2, isApplied: false, safeUntil: until };
  return { type, horizon, remains: null, ended: [], lastShards: null };
}

function keyOf(connection: Connection, { key }: Transfer['from']): StoredKey {
  return new StoredKey(connection, toBytes(Buffer.from(key, 'hex')));
}

async function renameShards(connection: Connection, { from, to }: Transfer): Promise<void> {
  const [source, target] = [keyOf(connection, from), keyOf(connection, to)];
  await fanOut(from.generation.shards, (shard) => {
    const { slot, data, gate, frozen } = source.names.shardKeys(from.generation, shard);
    const keys = [data, gate, frozen, target.names.shard(to.generation, shard).data];
    return connection.run(transfer, slot, keys, [TRANSFERRED_FENCE_MS]);
  });
}

/** No client writes to the new generation before the switch has ended, so this is exact. */
async function isEmpty(key: StoredKey, generation: Generation): Promise<boolean> {
  const exists = (shard: number): Promise<number> =>
    key.connection.call('EXISTS', key.names.shard(generation, shard).data);
  return (await fanOut(generation.shards, exists)).every((count) => Number(count) === 0);
}

/** Every client waits for a switch, so a replica that does not answer must not hold it up. */
async function onReplicasIfPossible(barrier: Barrier, step: () => Promise<unknown>): Promise<void> {
  let isDone = false;
  await barrier
    .after(() => step().then(() => (isDone = true)))
    .catch((error: unknown) => {
      if (!isDone) throw error;
    });
}

export async function finishSwitch(layout: Layout, manifest: Common & Switching): Promise<void> {
  const { key } = layout;
  const { outgoing, transfer, then, unlessEmpty } = manifest;
  const barrier = new Barrier(key);
  try {
    // A failover must not keep the work on the shards and lose the swap that explains it, nor the other way round.
    await onReplicasIfPossible(barrier, () => Promise.resolve());
    await freeGenerations(key, outgoing, outgoing.length > 1 ? FENCE_MS : DELETED_FENCE_MS);
    if (transfer) await onReplicasIfPossible(barrier, () => renameShards(key.connection, transfer));
  } finally {
    barrier.close();
  }
  const next = revise(manifest, then);
  if (unlessEmpty && (await isEmpty(key, transfer!.to.generation))) {
    await freeGenerations(key, [transfer!.from.generation], DELETED_FENCE_MS);
    return void (await key.swap(layout, { ...deletion(next), outgoing: next.retired }));
  }
  await key.swap(
    layout,
    next,
    endSwitch,
    [key.names.companion('incoming'), key.names.progress],
    [Number(restsOnPlain(then))],
  );
}

import { awaitsReplicas } from '../layout/manifest';
import { StoredKey } from '../layout/stored-key';
import { collectorOf } from '../protocol/collector/collector';
import { leftoversOf } from '../protocol/listing';
import type { LifeChange, ScriptKey } from '../protocol/together/request';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import { fenceStartOf } from './checks';
import { deleteIfEmpty } from './emptiness';
import { freeShards } from './free-shards';
import { reloadLayout } from './layout-cache';
import { followTtlChange, noteFieldTtls } from './life';
import { LiveKey } from './live-key';

async function followChange(
  connection: Connection,
  { layout }: ScriptKey,
  change: LifeChange,
): Promise<void> {
  const { name, fence, isEmpty, ttlBefore, ttl, deadline } = change;
  const key = layout?.key ?? new StoredKey(connection, name);
  if (change.gotFieldTtl) await noteFieldTtls(key);
  if (fence === '') {
    await freeShards(key, layout?.manifest ?? key.neverMoved);
  } else if (isEmpty) {
    await deleteIfEmpty(key);
  } else if (layout && fence === fenceStartOf(layout)) {
    await followTtlChange(new LiveKey(connection, name), layout, [0, ttlBefore, ttl, deadline]);
  } else {
    // Another key was renamed to this name. Loading the layout gives the shards their gates.
    const { manifest } = await reloadLayout(connection, name);
    if (awaitsReplicas(manifest)) collectorOf(connection).collectSoon(leftoversOf(key));
  }
}

/**
 * Tidies up after a script that has deleted, emptied, replaced or renamed keys, or changed their TTLs. It never
 * rejects, because the script has been applied. The key's next user, or the collector, finishes whatever fails here.
 */
export async function followChanges(
  connection: Connection,
  keys: readonly ScriptKey[],
  changes: readonly LifeChange[],
): Promise<void> {
  const byName = new Map(keys.map((key) => [key.name, key]));
  await fanOutOver(changes, (change) =>
    followChange(connection, byName.get(change.name)!, change).catch(() => undefined),
  );
}

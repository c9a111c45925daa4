import type { Bytes } from '../redis/bytes';
import { perClient } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { defineScript } from '../redis/script';
import { SLOT_COUNT } from '../redis/slots';
import type { KeyNames } from './names';

const doNothing = defineScript('reads', 'return 0');

const stateOf = perClient((): { isSharded?: Promise<boolean>; told: Set<string> } => ({ told: new Set() }));

/**
 * Some services take a plain client and shard behind it, so keyshard cannot see their nodes. They give themselves
 * away by refusing a script with keys in two slots. Each `warning` is given once for a client.
 */
export async function warnIfShardsAreHidden(
  connection: Connection,
  names: KeyNames,
  warning: string,
): Promise<void> {
  if (connection.isCluster) return;
  const state = stateOf(connection);
  const keys = [0, 1].map((step): Bytes => names.companion('probe', (names.slot + step) % SLOT_COUNT));
  state.isSharded ??= connection.run(doNothing, names.slot, keys).then(
    () => false,
    (error: unknown) => isReplyError(error, 'CROSSSLOT'),
  );
  if (!(await state.isSharded) || state.told.has(warning)) return;
  state.told.add(warning);
  process.emitWarning(`This service hides its shards from the client, so ${warning}`, {
    code: 'KEYSHARD_NOT_SPREAD',
  });
}

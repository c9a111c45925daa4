import { perClient } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { defineScript } from '../redis/script';
import { SLOT_COUNT } from '../redis/slots';
import type { KeyNames } from './names';

/** KEYS: 1 and 2, any two names, which it does not touch.  ARGV: none.  Reply: 0. */
const doNothing = defineScript('reads', 'return 0');

interface ClientState {
  hidesShards?: Promise<boolean>;
  readonly warningsGiven: Set<string>;
}

const stateOf = perClient((): ClientState => ({ warningsGiven: new Set() }));

/** Runs an empty script on keys in two slots. They are named after the user's key, so that its ACL covers them. */
async function refusesTwoSlots(connection: Connection, names: KeyNames): Promise<boolean> {
  const nextSlot = (names.slot + 1) % SLOT_COUNT;
  const keys = [names.companion('probe'), names.companion('probe', nextSlot)];
  try {
    await connection.run(doNothing, names.slot, keys);
    return false;
  } catch (error) {
    return isReplyError(error, 'CROSSSLOT');
  }
}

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
  state.hidesShards ??= refusesTwoSlots(connection, names);
  const hidesShards = await state.hidesShards;
  if (!hidesShards || state.warningsGiven.has(warning)) return;
  state.warningsGiven.add(warning);
  process.emitWarning(`This service hides its shards from the client, so ${warning}`, {
    code: 'KEYSHARD_NOT_SPREAD',
  });
}

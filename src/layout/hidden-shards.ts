import type { Bytes } from '../redis/bytes';
import { perClient } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { defineScript } from '../redis/script';
import { SLOT_COUNT } from '../redis/slots';
import type { KeyNames } from './names';

/**
 * Finds out what a script may reach: it declares keys in two slots, and reads a key that it has not declared.
 * KEYS: 1 and 2, any two names, which it does not touch.  ARGV: 1 a third name.  Reply: 0 or 1.
 */
const reachFar = defineScript('reads', `return redis.call('EXISTS', ARGV[1])`);

/** What a script may reach on a service that takes a plain client. */
type Reach = 'any key' | 'declared keys' | 'one slot';

interface ClientState {
  reach?: Promise<Reach>;
  readonly warningsGiven: Set<string>;
}

const stateOf = perClient((): ClientState => ({ warningsGiven: new Set() }));

/** A name in another slot than the key's. It is named after the key, so that an ACL for the key covers it. */
export function farProbe(names: KeyNames): Bytes {
  return names.companion('probe', (names.slot + 1) % SLOT_COUNT);
}

/** Runs a script on keys in two slots. */
async function tryReach(connection: Connection, names: KeyNames): Promise<Reach> {
  const keys = [names.companion('probe'), farProbe(names)];
  try {
    await connection.run(reachFar, names.slot, keys, [names.absent]);
    return 'any key';
  } catch (error) {
    if (connection.learnsOfSlots(error)) return 'one slot';
    if (isReplyError(error) && /undeclared/i.test(error.message)) return 'declared keys';
    throw error;
  }
}

/** What a script may reach, cached for each client. A probe that fails is not cached, so the next call tries again. */
function reachOf(connection: Connection, names: KeyNames): Promise<Reach> {
  const state = stateOf(connection);
  state.reach ??= tryReach(connection, names).catch((error: unknown) => {
    state.reach = undefined;
    throw error;
  });
  return state.reach;
}

/** Whether this is one server, on which a script can reach every key. There, shards are together by default. */
export async function isOneServer(connection: Connection, names: KeyNames): Promise<boolean> {
  return !connection.obeysSlots && (await reachOf(connection, names)) === 'any key';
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
  const reach = await reachOf(connection, names).catch(() => undefined);
  if (reach !== 'one slot' || state.warningsGiven.has(warning)) return;
  state.warningsGiven.add(warning);
  process.emitWarning(`This service hides its shards from the client, so ${warning}`, {
    code: 'KEYSHARD_NOT_SPREAD',
  });
}

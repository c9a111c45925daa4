import { deleteInsteadOfExpiring } from '../collections/emptiness';
import { freeShards } from '../collections/free-shards';
import { LEASE_MS, reloadLayout, whereaboutsIn } from '../collections/layout-cache';
import { placementOf } from '../collections/placement-of';
import { EXPIRIES } from '../commands/command-lists';
import { setOptionsIn } from '../commands/set-options';
import type { Traits } from '../commands/traits';
import type { StoredManifest } from '../layout/manifest';
import { StoredKey } from '../layout/stored-key';
import { staleLayout } from '../protocol/move';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { fanOutOver } from '../redis/fan-out';
import type { CommandWords, Request } from '../redis/transport';
import { liveManifestIn, manifestsBeside, manifestsInFences } from './fence-checks';
import type { Session } from './session';

// Some commands, such as TTL, EXPIRE, SET and DEL, do no harm to a fence: a sharded key's TTL is the fence's own, and
// the collector frees the shards of a key whose fence is gone. So on a key that is taken to be plain they are sent
// unchanged, with a check in the same round trip. If the check finds the key sharded, what the command did to the
// fence is then carried through to the shards.

/** A key that a command found sharded, and its manifest at that moment. */
interface Met {
  readonly key: StoredKey;
  readonly manifest: StoredManifest;
}

/**
 * False for a command that sets a TTL of under LEASE_MS. Other clients may use a cached layout for that long, so such
 * a TTL has to be announced to them first.
 */
function outlastsLeases({ name, args }: CommandWords): boolean {
  const expiry = EXPIRIES.get(name);
  if (!expiry) return true;
  const ms = Number(String(args[1])) * expiry.unitMs;
  return (expiry.isAbsolute ? ms - Date.now() : ms) >= LEASE_MS;
}

/**
 * Whether a call may be sent unchanged. The caller must also make sure that no earlier call on its keys could still
 * be refused.
 */
export function maySendAsItself(connection: Connection, command: CommandWords, { onFence }: Traits): boolean {
  switch (onFence) {
    case 'reads':
      return true;
    case 'sets a TTL':
      return outlastsLeases(command);
    case 'replaces':
      return command.name !== 'SET' || setOptionsIn(command.args) === 'any key';
    case 'deletes':
      // Shards on other nodes do not see the fence go, and would take writes that the deletion then loses.
      return !connection.obeysSlots;
    default:
      return false;
  }
}

/** Sends the command and its check before it returns. It rejects with a refusal if the command must be run again. */
export function sendAsItself<Raw>(
  session: Session<Raw>,
  request: Request<Raw>,
  traits: Traits,
  keys: readonly Bytes[],
): Promise<Raw> {
  const { connection } = session.caller;
  const check = traits.onFence === 'deletes' ? manifestsInFences : manifestsBeside;
  return connection.inOneWrite(() => {
    let manifests: (Bytes | null)[] | undefined;
    const note = (found: (Bytes | null)[]): void => {
      manifests = found;
    };
    // If the check fails, the command counts as one that did not go through keyshard, which is safe for these
    // commands.
    const checking = check(connection, keys).then(note, () => note([]));
    const judge = (reply: Raw): Raw | Promise<Raw> => {
      // The check's reply has usually come first.
      if (!manifests) return checking.then(() => judge(reply));
      const met = keysMet(connection, keys, manifests, traits.onFence === 'reads');
      return met.length === 0 ? reply : followUp(session, traits, met, reply);
    };
    return request.send().then(judge);
  });
}

/** Resolves to the reply that the command would have had, if it had met the keys and not their fences. */
async function followUp<Raw>(
  { relay }: Session<Raw>,
  { onFence }: Traits,
  met: Met[],
  reply: Raw,
): Promise<Raw> {
  const { replies } = relay;
  const outcome = replies.decode(reply);
  const didNothing = outcome === null || Number(outcome) === 0;
  if (onFence === 'reads' || (onFence === 'replaces' && didNothing)) {
    // A sharded key that is empty has a fence, but does not exist.
    if (await isAnySharded(met)) throw staleLayout();
    return reply;
  }
  // The command has been applied. If what follows fails, the collector does the rest.
  if (onFence === 'sets a TTL') {
    const wasEmpty = await deleteIfOnlyFence(met[0]!).catch(() => false);
    return wasEmpty ? replies.encode(0, 'integer') : reply;
  }
  const wereEmpty = onFence === 'deletes' ? await fanOutOver(met, hadNoElements) : [];
  await fanOutOver(met, ({ key, manifest }) => freeShards(key, manifest).catch(() => undefined));
  const emptyKeys = wereEmpty.filter(Boolean).length;
  return emptyKeys === 0 ? reply : replies.encode(Math.max(0, Number(outcome) - emptyKeys), 'integer');
}

/**
 * The keys that the check found sharded. If a manifest cannot be read, a read fails. A write does not, since it has
 * been applied by now: it counts as a command that did not go through keyshard.
 */
function keysMet(
  connection: Connection,
  keys: readonly Bytes[],
  stored: readonly (Bytes | null)[],
  isRead: boolean,
): Met[] {
  const met: Met[] = [];
  stored.forEach((text, at) => {
    try {
      const manifest = liveManifestIn(text, keys[at]!);
      if (manifest) met.push({ key: new StoredKey(connection, keys[at]!), manifest });
    } catch (error) {
      if (isRead) throw error;
    }
  });
  return met;
}

async function isAnySharded(met: readonly Met[]): Promise<boolean> {
  const layouts = await fanOutOver(met, ({ key }) => reloadLayout(key.connection, key.name));
  return layouts.some(whereaboutsIn);
}

/**
 * Deletes a sharded key that has just been given a TTL but is empty, and resolves to whether it did. To Redis such a
 * key would not exist. Loading the layout also tells the collector of the new TTL.
 */
async function deleteIfOnlyFence(met: Met): Promise<boolean> {
  const layout = await reloadLayout(met.key.connection, met.key.name);
  return whereaboutsIn(layout) !== null && layout.ttl !== null && deleteInsteadOfExpiring(met.key);
}

/**
 * Whether a key whose fence has just been deleted was empty, in which case DEL must not count it. Only a key at rest
 * can have been empty for longer than a moment.
 */
async function hadNoElements({ key, manifest }: Met): Promise<boolean> {
  if (manifest.phase !== 'rest') return false;
  // The fence is gone, so the layout cannot be loaded. The manifest from the check is enough to find the shards.
  const layout = { key, manifest, stored: '' as Bytes, isFenced: false, keyType: 'none', ttl: null };
  return placementOf(layout)
    .isEmpty()
    .catch(() => false);
}

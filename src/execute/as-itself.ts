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

// Some commands do no harm to a fence: only the key itself has a TTL, and what a deleted key leaves is collected. So
// they go to a key that is taken to be plain as they are, with a check beside them. If the check finds the key
// sharded, what the command did to the fence is then carried through to the shards.

/** A key that a command found sharded, and its manifest at that moment. */
interface Met {
  readonly key: StoredKey;
  readonly manifest: StoredManifest;
}

/** Other clients go by a cached TTL for up to LEASE_MS, so a shorter one has to be announced to them first. */
function outlastsLeases({ name, args }: CommandWords): boolean {
  const expiry = EXPIRIES.get(name);
  if (!expiry) return true;
  const ms = Number(String(args[1])) * expiry.unitMs;
  return (expiry.isAbsolute ? ms - Date.now() : ms) >= LEASE_MS;
}

/** Whether this call may be sent as itself, if no earlier one on its keys could still be refused. */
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
    // Without the check it is a raw command, which is safe.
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

/** A manifest that cannot be read fails a read. A write has been applied by now, and counts as a raw command. */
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

/** A key with no elements takes no TTL. Loading the layout also tells the collector of the new one. */
async function deleteIfOnlyFence(met: Met): Promise<boolean> {
  const layout = await reloadLayout(met.key.connection, met.key.name);
  return whereaboutsIn(layout) !== null && layout.ttl !== null && deleteInsteadOfExpiring(met.key);
}

/** For a key whose fence has just been deleted. Only one at rest can have been empty for longer than a moment. */
async function hadNoElements({ key, manifest }: Met): Promise<boolean> {
  if (manifest.phase !== 'rest') return false;
  // The fence is gone, so the layout cannot be loaded. The manifest from the check is enough to find the shards.
  const layout = { key, manifest, stored: '' as Bytes, isFenced: false, keyType: 'none', ttl: null };
  return placementOf(layout)
    .isEmpty()
    .catch(() => false);
}

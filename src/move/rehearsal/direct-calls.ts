import {
  DELETIONS,
  EXPIRIES,
  KNOWN,
  ON_HASHES,
  ON_SETS,
  ON_SORTED_SETS,
  ON_STRINGS,
  READS_LIFE,
  RENAMES,
  SCRIPTS,
  SORTS,
} from '../../commands/command-lists';
import { GUARD_MARK } from '../../execute/guards';
import { IN_MULTI, NEED_OF } from '../../execute/note-taking';
import { NEEDS_MARK, UNSUPPORTED_MARK } from '../../execute/unsupported';
import { kindOf } from '../../layout/kinds';
import { parseCompanion } from '../../layout/names';
import { StoredKey } from '../../layout/stored-key';
import { type Need, notesOn } from '../../protocol/notes';
import { sum } from '../../quantities';
import { type Bytes, NO_BYTES, toBytes, toName, toText } from '../../redis/bytes';
import { effectOf, keysOf } from '../../redis/command-keys';
import type { Connection } from '../../redis/connection';
import { unlessBlocked } from '../../redis/failures';
import { fanOutOver } from '../../redis/fan-out';
import { type SeenCommand, unescapeWord } from '../../redis/monitor';
import type { Primary } from '../../redis/nodes';
import { neutralize, printable } from '../../redis/quoting';
import { joiningRuns } from '../../redis/shared-runs';
import { spellerOf, type Survival } from '../../redis/spelling';
import { SeenSorts } from './seen-sorts';

/** The keys that a change would take away from old code. */
export interface Watched {
  /** If it is one key. */
  readonly key?: Bytes;
  readonly matches: (key: Bytes) => boolean;
  /** The types that it changes. A pattern may match others, such as a lock beside each cart. */
  readonly types: readonly string[];
  /** True for collections, which `withSharding` and the proxy go on serving. */
  readonly staysNative: boolean;
  /**
   * For collections: whether their shards will be together. By default they will be on a single server, and wherever a
   * note asks for it.
   */
  readonly together?: boolean;
}

export interface DirectCaller {
  address: string;
  /** As set by CLIENT SETNAME, or ''. */
  name: string;
  command: string;
  /** Whether it came through `withSharding` or the proxy. */
  upgraded: boolean;
  /** What would keep it working: going through keyshard, shards that are together, a plain key, or the typed wrapper of a string or an object. */
  needs: 'keyshard' | Need | 'wrapper';
  calls: number;
  /** One of the keys that it named. */
  key: string | Buffer;
  /** For a rename: a name that it gave to such a key. */
  renamedTo?: string | Buffer;
}

/** Commands that mean the same on a key before and after its change, or that only look at it from outside. */
const HARMLESS = new Set([
  ...DELETIONS,
  ...EXPIRIES.keys(),
  ...READS_LIFE,
  'DEBUG',
  'MEMORY',
  'OBJECT',
  'PERSIST',
  'TYPE',
]);
const COMMANDS_OF: Partial<Record<string, ReadonlySet<string>>> = {
  hash: ON_HASHES,
  set: ON_SETS,
  zset: ON_SORTED_SETS,
  string: ON_STRINGS,
};
/** Follows the name of an upgraded client's script, for a key that is not among its KEYS. */
export const UNDECLARED = ' with an undeclared key';
const MAX_CALLERS = 1000;
const MAX_KEYS_OF_A_CALLER = 50;

/** A call that a change would break. */
type Breakage = Pick<DirectCaller, 'command' | 'upgraded' | 'needs'>;

/** One command as MONITOR showed it, or a script with the commands that it ran. */
interface SeenCall {
  readonly client: string;
  readonly breakage: Breakage;
  /** The keys on which it has been counted. */
  readonly counted: Set<Bytes>;
}

/** How often one client sent one command, by key. */
interface Tally {
  readonly address: string;
  readonly breakage: Breakage;
  readonly calls: Map<Bytes, number>;
}

function idOf(client: string, { command, needs }: Breakage): string {
  return `${client} ${needs} ${command}`;
}

function isChangedKind(kind: string): boolean {
  return kind === 'sharded key' || kind === 'split object' || kind === 'chunked string';
}

export function nameIn(command: string): string {
  return command.replace(IN_MULTI, '').replace(UNDECLARED, '');
}

/** A command that keyshard does not know is taken to have its key first, as most do. */
function keysNamedBy(words: string[]): Bytes[] {
  const keys = keysOf(words);
  const isUnknown = keys.length === 0 && !KNOWN.has(words[0]!.toUpperCase());
  return (isUnknown ? words.slice(1, 2) : keys).map(unescapeWord);
}

export function watchedKey({ name }: StoredKey, type: string, { together }: { together: boolean }): Watched {
  return { key: name, matches: (key) => key === name, types: [type], staysNative: true, together };
}

const clientLists = joiningRuns<Map<string, string>>();

/** The names of a node's clients, by address. Migrations that are rehearsed together share one reading. */
function clientNames(connection: Connection, node: Primary): Promise<Map<string, string>> {
  return clientLists(connection, toBytes(node.address), async () => {
    const list = await unlessBlocked(connection.send<Bytes>(node, 'CLIENT', ['LIST']));
    const clients = toText(list ?? NO_BYTES).matchAll(/ addr=(\S+) .*? name=(\S*) /g);
    return new Map(Array.from(clients, ([, address, name]) => [address!, neutralize(name!)]));
  });
}

/** The command inside one of keyshard's guards, whose words are EVAL, the script, a count, that many keys, and the command. */
function commandInGuard(words: string[]): string | undefined {
  return words[1]?.startsWith(GUARD_MARK) ? words[3 + Number(words[2])] : undefined;
}

/**
 * An upgraded client reports a call that it has refused by an HEXISTS with a marked `field`. This reads the mark.
 * Undefined if `field` is no such mark.
 */
function refusedCallIn(field = ''): Breakage | undefined {
  if (!field.startsWith(UNSUPPORTED_MARK)) return undefined;
  const [command, needs] = field.slice(UNSUPPORTED_MARK.length).split(NEEDS_MARK);
  return { command: command!, upgraded: true, needs: needs === 'together' ? needs : 'plain' };
}

/** Picks the direct calls out of one server's MONITOR lines. It keeps names of keys and commands, and no value. */
export class DirectCalls {
  /** How many calls it has seen on matching keys of any type, and sorts that may read such keys. */
  seen = 0;
  hasLeftSomeOut = false;
  private readonly admitted = new Map<string, number>();
  private readonly names = new Map<string, string>();
  private readonly tallies = new Map<string, Tally>();
  /** By the id of a tally of renames: the last new name that it gave to a key that matches. */
  private readonly newNames = new Map<string, Bytes>();
  private readonly inTransaction = new Set<string>();
  private readonly sorts: SeenSorts<Breakage>;
  /** The script that was seen last. MONITOR shows a script's commands after it, without saying whose they are. */
  private script: SeenCall | undefined;

  constructor(
    private readonly connection: Connection,
    private readonly watched: Watched,
    private readonly isOnReplica = false,
  ) {
    this.sorts = new SeenSorts(connection, watched);
  }

  see({ database, client, words }: SeenCommand): void {
    if (client === 'lua') {
      if (this.script) this.count(this.script, database, words);
      return;
    }
    const name = words[0]!.toUpperCase();
    this.followClient(client, name, words);
    const breakage = this.breakageIn(client, name, words);
    const call = breakage && { client, breakage, counted: new Set<Bytes>() };
    this.script = SCRIPTS.has(name) ? (call ?? this.undeclaredUseBy(client, name, words)) : undefined;
    if (call) this.count(call, database, words);
  }

  /**
   * A script that comes through keyshard survives a split only on the keys that it declares. This gives the call under
   * which its commands on any other key are counted.
   */
  private undeclaredUseBy(client: string, name: string, words: string[]): SeenCall | undefined {
    if (spellerOf(words[0]!) !== 'shards that are together') return undefined;
    const breakage: Breakage = { command: name + UNDECLARED, upgraded: true, needs: 'plain' };
    return { client, breakage, counted: new Set(keysNamedBy(words)) };
  }

  /** Notes whether a client is in a transaction, and what it calls itself. */
  private followClient(client: string, name: string, words: string[]): void {
    if (name === 'MULTI') this.inTransaction.add(client);
    if (name === 'EXEC' || name === 'DISCARD') this.inTransaction.delete(client);
    const setsName = name === 'CLIENT' && words[1]?.toUpperCase() === 'SETNAME';
    if (setsName && this.names.size < MAX_CALLERS) {
      this.names.set(client, printable(unescapeWord(words[2] ?? '')));
    }
  }

  /** Undefined if the change would do the command no harm. */
  private breakageIn(client: string, name: string, words: string[]): Breakage | undefined {
    const speller = spellerOf(words[0]!);
    if (speller === 'keyshard') return name === 'HEXISTS' ? refusedCallIn(words[2]) : undefined;
    const needs = this.needOf(speller);
    if (needs === undefined) return undefined;
    // A replica's writes come from its primary, which spells some in its own way, and is watched itself.
    if (this.isOnReplica && effectOf(name) === 'writes') return undefined;

    const meant = (SCRIPTS.has(name) ? commandInGuard(words) : undefined) ?? name;
    // This covers only raw commands, and the keys of typed wrappers. keyshard refuses some of the same commands to an
    // upgraded client, such as a DEL in a transaction on spread shards.
    if (HARMLESS.has(meant) && (needs === 'keyshard' || needs === 'wrapper')) return undefined;
    // keyshard puts a script of the application's into a transaction of its own.
    const command = this.inTransaction.has(client) && !SCRIPTS.has(meant) ? meant + IN_MULTI : meant;
    return { command, upgraded: speller !== 'other', needs };
  }

  /**
   * What a command will lack after the change, if anything. `speller` is the mark that keyshard leaves in the case of a
   * command's name: see redis/spelling.ts.
   */
  private needOf(speller: Survival | 'other'): DirectCaller['needs'] | undefined {
    const { staysNative, together = !this.connection.obeysSlots } = this.watched;
    if (!staysNative) return 'wrapper';
    if (speller === 'other') return 'keyshard';
    const survives = speller === 'any shards' || (speller === 'shards that are together' && together);
    return survives ? undefined : NEED_OF[speller];
  }

  /** Whether the key's plan will keep its shards together for this caller, who has left a note. */
  private async isServedByNote({ needs, key }: DirectCaller): Promise<boolean> {
    const { together, types } = this.watched;
    if (needs !== 'together' || together !== undefined) return false;
    const notes = await notesOn(new StoredKey(this.connection, toBytes(key)), types[0]!);
    return notes.some((note) => note.needs === 'together');
  }

  /**
   * The callers that have been seen. With `isChanged` only calls on keys that have been changed already count, and
   * without it only calls on keys that are yet to be. `node` is asked for the clients' names.
   */
  async callers(isChanged: boolean, node?: Primary): Promise<DirectCaller[]> {
    const { connection, watched } = this;
    const tallies = [...this.tallies.values()];
    const keys = [...new Set(tallies.flatMap(({ calls }) => [...calls.keys()]))];
    const kinds = new Map(
      await fanOutOver(keys, async (key) => [key, await kindOf(connection, key)] as const),
    );
    const isCounted = (key: Bytes, command: string): boolean => {
      const kind = kinds.get(key)!;
      if (isChanged) return isChangedKind(kind);
      if (kind !== 'none') return watched.types.includes(kind);
      return (
        watched.key !== undefined || watched.types.some((type) => COMMANDS_OF[type]!.has(nameIn(command)))
      );
    };
    const found = tallies.flatMap(({ address, breakage, calls }) => {
      const own = [...calls].filter(([key]) => isCounted(key, breakage.command));
      if (own.length === 0) return [];
      return [{ address, breakage, calls: sum(own.map(([, count]) => count)), key: own[0]![0] }];
    });
    const byPattern = await this.sorts.readers((kind) =>
      isChanged ? isChangedKind(kind) : watched.types.includes(kind),
    );
    const listed = new Set(found.map(({ address, breakage }) => idOf(address, breakage)));
    for (const reader of byPattern) {
      const id = idOf(reader.address, reader.breakage);
      if (!listed.has(id)) found.push(reader);
      listed.add(id);
    }
    const names = node && found.length > 0 ? await clientNames(connection, node) : undefined;
    const callers = found.map(({ address, breakage, calls, key }): DirectCaller => {
      const name = names?.get(address) ?? this.names.get(address) ?? '';
      const newName = this.newNames.get(idOf(address, breakage));
      return {
        address,
        name,
        ...breakage,
        calls,
        key: toName(key),
        ...(newName && { renamedTo: toName(newName) }),
      };
    });
    const areServed = await fanOutOver(callers, (caller) => this.isServedByNote(caller));
    return callers.filter((_, at) => !areServed[at]);
  }

  /**
   * Starts a tally for a new caller. Each command has its own quota of callers, so that calls on matching keys of other
   * types cannot crowd out a real caller.
   */
  private admit(id: string, address: string, breakage: Breakage): void {
    const { command } = breakage;
    const admitted = this.admitted.get(command) ?? 0;
    if (admitted === MAX_CALLERS) {
      this.hasLeftSomeOut = true;
      return;
    }
    this.admitted.set(command, admitted + 1);
    this.tallies.set(id, { address, breakage, calls: new Map() });
  }

  private count({ client, breakage, counted }: SeenCall, database: number, words: string[]): void {
    if (database !== this.connection.database) return;
    const id = idOf(client, breakage);
    if (SORTS.has(words[0]!.toUpperCase())) {
      const mayReadWatched = this.sorts.note(client, breakage, words.slice(1).map(unescapeWord));
      if (mayReadWatched) this.seen++;
    }
    for (const key of keysNamedBy(words)) {
      if (counted.has(key) || !this.watched.matches(key) || parseCompanion(key)) continue;
      counted.add(key);
      this.seen++;
      if (!this.tallies.has(id)) this.admit(id, client, breakage);
      const calls = this.tallies.get(id)?.calls;
      if (calls && (calls.has(key) || calls.size < MAX_KEYS_OF_A_CALLER)) {
        calls.set(key, (calls.get(key) ?? 0) + 1);
      }
    }
    this.noteRename(id, words);
  }

  private noteRename(id: string, words: string[]): void {
    if (!RENAMES.has(words[0]!.toUpperCase()) || !this.tallies.has(id)) return;
    const [from, to] = keysNamedBy(words);
    if (to !== undefined && this.watched.matches(from!)) this.newNames.set(id, to);
  }
}

import { invalidArgument, onlyKnownOptions, wholeNumber } from '../../arguments';
import { KeyshardError } from '../../errors';
import { wrongType } from '../../layout/kinds';
import { BatchSizer } from '../../pacing/batch-sizer';
import { formatDuration, plural } from '../../quantities';
import { BATCH_ELEMENTS } from '../../redis/batches';
import { type Bytes, NO_BYTES, toName } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { serverTime } from '../../redis/nodes';
import { quoted } from '../../redis/quoting';
import { defineScript, type Script, TYPE_OF } from '../../redis/script';
import { slotOf } from '../../redis/slots';
import { addListed, type Effects, type EffectsWith, noEffects, skip } from '../effects';
import { MIGRATION, type Migration, type MigrationContext } from '../migration';
import { checkSelection, selected, type Selection, SELECTION_OPTIONS } from '../selection';

export type TrimStreamOptions = Selection &
  (
    | { /** Keep this many of the newest entries. */ maxLength: number; maxAgeMs?: never }
    | { /** Keep the entries whose ids are younger than this. */ maxAgeMs: number; maxLength?: never }
  );

/**
 * Finds the oldest entries that may be trimmed. It stops at the first entry that a consumer group still needs: the
 * group's first pending entry, or the first that it has not been given.
 * Ids are padded with zeros so that they compare as strings. A padded id with a '1' appended sorts after that id and
 * before the next.
 * KEYS: 1 the stream.
 * ARGV: 1 the length to keep, 2 the oldest id to keep or '', 3 the most entries to find, 4 the id to start after or ''.
 * Reply, for both scripts that start with this: a DueReply.
 */
const FIND_DUE = `${TYPE_OF}
local stream = KEYS[1]
local maxLength, oldestKept, mostToFind, startAfter = unpack(ARGV)
if typeOf(stream) ~= 'stream' then return { 0, '', false, typeOf(stream) } end
local function padded(id)
  local time, number = string.match(id, '(%d+)-(%d+)')
  return string.rep('0', 20 - #time) .. time .. string.rep('0', 20 - #number) .. number
end
local firstNeeded, neededBy = false, false
for _, flat in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
  local group = {}
  for i = 1, #flat, 2 do group[flat[i]] = flat[i + 1] end
  local first = padded(group['last-delivered-id']) .. '1'
  local pending = group.pending > 0 and padded(redis.call('XPENDING', stream, group.name)[2])
  if pending and pending < first then first = pending end
  if not firstNeeded or first < firstNeeded then firstNeeded, neededBy = first, group.name end
end
local most = math.min(tonumber(mostToFind), redis.call('XLEN', stream) - maxLength)
local start = startAfter == '' and '-' or '(' .. startAfter
local entries = most > 0 and redis.call('XRANGE', stream, start, '+', 'COUNT', most) or {}
local count, lastId, stoppedBy = 0, '', false
for _, entry in ipairs(entries) do
  local id = entry[1]
  if oldestKept ~= '' and padded(id) >= padded(oldestKept) then break end
  if firstNeeded and padded(id) >= firstNeeded then
    stoppedBy = neededBy
    break
  end
  count, lastId = count + 1, id
end`;

const REPLY = `return { count, lastId, stoppedBy, 'stream' }`;

/** Counts the entries that may be trimmed, and changes nothing. KEYS, ARGV and reply: as for FIND_DUE. */
const findDue = defineScript('reads', FIND_DUE, REPLY);

/** Trims the entries that it finds. KEYS, ARGV and reply: as for FIND_DUE, but ARGV 4 must be ''. */
const trimDue = defineScript(
  'frees',
  FIND_DUE,
  `if count > 0 then redis.call('XTRIM', stream, 'MAXLEN', redis.call('XLEN', stream) - count) end`,
  REPLY,
);

/** The oldest entries of a stream that may go. */
interface Due {
  readonly count: number;
  readonly lastId: Bytes;
  /** The consumer group that still needs the next entry, if that is why there are no more. */
  readonly stoppedBy: Bytes | null;
  /** What TYPE says of the key. */
  readonly type: string;
}

type DueReply = [count: number, lastId: Bytes, stoppedBy: Bytes | null, type: string];

class TrimStream implements Migration {
  readonly [MIGRATION] = true;
  readonly kind = 'trimStream';
  readonly summary: string;
  readonly isFinalAfterCleanup = true;
  readonly needsMemory = false;
  readonly keepsNoCopy = true;

  constructor(readonly options: TrimStreamOptions) {
    onlyKnownOptions(this.kind, options, [...SELECTION_OPTIONS, 'maxLength', 'maxAgeMs']);
    const { maxLength, maxAgeMs } = options;
    if ((maxLength === undefined) === (maxAgeMs === undefined)) {
      throw invalidArgument('Fill in either maxLength or maxAgeMs.');
    }
    const kept =
      maxAgeMs === undefined
        ? plural(wholeNumber('maxLength', maxLength, 0), 'entry', 'entries')
        : formatDuration(wholeNumber('maxAgeMs', maxAgeMs, 0));
    this.summary = `${checkSelection(options)} to the last ${kept}, which cannot be undone`;
  }

  plan(context: MigrationContext): Promise<Effects> {
    return this.trimAll(context);
  }

  up(context: MigrationContext): Promise<Effects> {
    return this.trimAll(context);
  }

  async down({ journal }: MigrationContext): Promise<Effects> {
    if (await journal.isEmpty()) return noEffects();
    throw new KeyshardError('IRREVERSIBLE', 'It cannot be reverted: the entries that it trimmed are gone.');
  }

  cleanup(): Promise<Effects> {
    return Promise.resolve(noEffects());
  }

  private async trimAll(context: MigrationContext): Promise<Effects> {
    const effects: EffectsWith<'others'> = { ...noEffects(), others: [] };
    for await (const names of selected(context, this.options)) {
      for (const name of names) {
        const { count, stoppedBy, type } = await this.trim(context, name);
        if (this.options.match === undefined && type !== 'stream' && type !== 'none') {
          throw wrongType(name, type, 'stream');
        }
        if (stoppedBy !== null) {
          skip(effects, {
            key: toName(name),
            reason: `its newer entries, which the group ${quoted(stoppedBy)} has not acknowledged; a later migration can trim them`,
          });
        }
        if (count === 0) continue;
        effects.changed++;
        context.onKeyChanged(name);
        addListed(effects.others, {
          key: toName(name),
          summary: `its oldest ${plural(count, 'entry', 'entries')} go, for good.`,
        });
      }
    }
    return effects;
  }

  /**
   * Trims one stream in batches. In a plan it goes through the same batches, and only counts. It removes no more
   * entries than were in excess at the start, so it ends however fast new ones are added.
   */
  private async trim(
    { connection, pacer, checkpoint, journal, isPlan }: MigrationContext,
    name: Bytes,
  ): Promise<Due> {
    const { maxLength = 0 } = this.options;
    const oldestKept = await this.oldestIdToKeep(connection, name);
    const run = async (script: Script, most: number, startAfter = NO_BYTES): Promise<Due> => {
      const args = [maxLength, oldestKept, most, startAfter];
      const [count, lastId, stoppedBy, type] = await connection.run<DueReply>(
        script,
        slotOf(name),
        [name],
        args,
      );
      return { count: Number(count), lastId, stoppedBy, type };
    };

    const first = await run(findDue, 1);
    if (first.count === 0) return first;
    if (!isPlan) await journal.note(name, 'trimmed');

    const excess = Number(await connection.call('XLEN', name)) - maxLength;
    const sizer = new BatchSizer(BATCH_ELEMENTS);
    let total = 0;
    let lastId = NO_BYTES;
    for (;;) {
      const size = Math.min(pacer.sizeFrom(sizer), excess - total);
      await pacer.untilDue(size, checkpoint);
      // A plan removes nothing, so it has to start after the entries that it has counted.
      const step = (): Promise<Due> => (isPlan ? run(findDue, size, lastId) : run(trimDue, size));
      const due = await pacer.timed(sizer, step, () => size, checkpoint);
      total += due.count;
      lastId = due.lastId;
      if (due.count < size || size <= 0) return { ...due, count: total };
    }
  }

  /** The lowest id that is young enough for `maxAgeMs`. Empty if the stream is trimmed by its length. */
  private async oldestIdToKeep(connection: Connection, name: Bytes): Promise<Bytes> {
    const { maxAgeMs } = this.options;
    if (maxAgeMs === undefined) return NO_BYTES;
    const now = await serverTime(connection, slotOf(name));
    return `${Math.max(0, now - maxAgeMs)}-0` as Bytes;
  }
}

/** Drops a stream's oldest entries in paced batches, but none that a consumer group has yet to acknowledge. */
export function trimStream(options: TrimStreamOptions): Migration {
  return new TrimStream(options);
}

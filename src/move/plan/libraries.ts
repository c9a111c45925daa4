import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { unlessBlocked } from '../../redis/failures';
import { quoted } from '../../redis/quoting';

/** A library that keeps data in Redis through its own client and scripts, so that its keys must stay as they are. */
export interface Library {
  readonly name: string;
  /** Its own way to keep a key small. */
  readonly remedy: string;
}

/** What gives a key away as a library's. */
interface Sign extends Library {
  readonly pattern: RegExp;
  /**
   * Given where the pattern alone is no proof: at least one of these keys must exist too. `$1` is the pattern's first
   * group.
   */
  readonly beside?: readonly string[];
}

const BULL_KEY =
  /^(.+:)(wait|paused|active|completed|failed|delayed|prioritized|priority|events|stalled|waiting-children|repeat|\d+(?::(?:logs|processed|dependencies))?)$/s;
const BULLMQ = {
  name: 'BullMQ',
  remedy:
    'Set removeOnComplete and removeOnFail, and call queue.clean() or queue.trimEvents(). For a backlog, add workers.',
};
const BULL = {
  name: 'Bull',
  remedy: 'Set removeOnComplete and removeOnFail, and call queue.clean(). For a backlog, add workers.',
};
const SIDEKIQ = {
  name: 'Sidekiq',
  remedy: 'Add workers for a backlog, fix the jobs that retry, and lower dead_max_jobs.',
};
const RESQUE = {
  name: 'Resque',
  remedy: 'Add workers for a backlog, and clear failed jobs with Resque::Failure.clear.',
};
const CELERY = {
  name: 'Celery',
  remedy: 'Add workers for a backlog, or run celery purge. Set result_expires, or ignore_result.',
};
const REDISSON = {
  name: 'Redisson',
  remedy: 'Give its entries a TTL or a maximum size, or use its own data partitioning.',
};
const SPRING = {
  name: 'Spring Session',
  remedy: 'Shorten the session timeout, keep less in each session, and let its clean-up task run.',
};

/** The first sign that fits decides. A namespace may come before any of these names. */
const SIGNS: Sign[] = [
  { ...BULLMQ, pattern: BULL_KEY, beside: ['$1meta'] },
  { ...BULL, pattern: BULL_KEY, beside: ['$1stalled-check'] },
  { ...BULL, pattern: /^((?:.*:)?\{?bull\}?:.+:)[^:]+$/s, beside: ['$1id'] },
  { ...BULLMQ, pattern: /(^|:)\{?bull\}?:/ },
  { ...RESQUE, pattern: /(^|:)resque:/ },
  {
    ...SIDEKIQ,
    pattern: /^(.*?:)??(?:queue:.+|retry|schedule|dead)$/s,
    beside: ['$1stat:processed', '$1processes', '$1queues'],
  },
  {
    ...CELERY,
    pattern: /(^|:)(celery(\W\W\d+)?$|celery-task(set)?-meta-|_kombu\.binding\.|unacked(_index)?$)/,
  },
  { ...CELERY, pattern: /^(.+?)(?:\W\W\d+)?$/s, beside: ['_kombu.binding.$1'] },
  { ...REDISSON, pattern: /(^|:)redisson[_:]/ },
  {
    ...REDISSON,
    pattern: /^(.+)$/s,
    beside: ['redisson__timeout__set:{$1}', 'redisson__idle__set:{$1}', '{$1}:redisson_options'],
  },
  { ...SPRING, pattern: /(^|:)spring:session:|:(sessions:expirations|expirations:\d{13})$/ },
];

async function showsSign(connection: Connection, key: Bytes, { pattern, beside }: Sign): Promise<boolean> {
  if (!pattern.test(key)) return false;
  if (!beside) return true;
  const names = beside.map((replacement) => key.replace(pattern, replacement) as Bytes);
  const replies = await Promise.all(names.map((name) => unlessBlocked(connection.call('EXISTS', name))));
  return replies.some((reply) => Number(reply) === 1);
}

export async function libraryOf(connection: Connection, key: Bytes): Promise<Library | undefined> {
  const isShown = await Promise.all(SIGNS.map((sign) => showsSign(connection, key, sign)));
  const sign = SIGNS.find((_, at) => isShown[at]);
  return sign && { name: sign.name, remedy: sign.remedy };
}

/** For a plan that would change one of the library's keys. */
export function warningAbout(key: Bytes, { name, remedy }: Library): string {
  return `${quoted(key)} looks like a key of ${name}, which this would break. ${remedy}`;
}

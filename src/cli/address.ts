import { invalidArgument } from '../arguments';

export interface Endpoint {
  readonly host: string;
  readonly port: number;
}

export interface Address {
  readonly endpoints: readonly Endpoint[];
  readonly username?: string;
  readonly password?: string;
  readonly tls: boolean;
  /** Undefined if the URL names none. */
  readonly db?: number;
  /** A Unix socket, in place of endpoints. */
  readonly path?: string;
  readonly family?: number;
  readonly sentinel?: { name: string; username?: string; password?: string };
}

// Not `new URL`: it cannot take a list of Sentinels, and misreads a password that holds # or / as a host.
const ADDRESS = /^(?:redis|valkey)(s?)(\+sentinel)?:\/\/(?:(.*)@)?([^/?@]+)(?:\/([^?@]*))?(?:\?([^@]*))?$/s;
const SOCKET = /^(?:(?:redis|valkey)\+)?unix:\/\/(?:(.*)@)?(\/[^?@]+)(?:\?([^@]*))?$/s;
const ENDPOINT = /^(?:\[([\da-f:.]+)\]|([\w.-]+))(?::(\d{1,5}))?$/i;
const SENTINEL_PARAMETERS = ['sentinelUsername', 'sentinelPassword'];

/** No message here repeats the address: it may hold a password. */
function malformed(problem: string): Error {
  return invalidArgument(
    `The Redis URL ${problem}. Use redis[s]://host[:port][/db], unix:///path or redis[s]+sentinel://host:port,host:port/name[/db], with any user and password before the host.`,
  );
}

function decode(text: string | undefined): string | undefined {
  try {
    return text ? decodeURIComponent(text) : undefined;
  } catch {
    throw malformed('has a % that is not an escape; write it as %25');
  }
}

function parseEndpoint(text: string, defaultPort: number): Endpoint {
  const [, ipv6, host = ipv6, port = defaultPort] = ENDPOINT.exec(text) ?? [];
  if (!host || Number(port) < 1 || Number(port) > 65_535) throw malformed('has a bad host or port');
  return { host, port: Number(port) };
}

/** Not URLSearchParams, which takes a + for a space. */
function parseQuery(query: string | undefined, known: string[]): Partial<Record<string, string>> {
  const pairs = (query ?? '')
    .split('&')
    .filter(Boolean)
    .map((pair) => pair.split(/=(.*)/s) as [string, string?]);
  if (pairs.some(([name]) => !known.includes(name))) {
    throw malformed(`has a ?parameter other than ${known.join(', ')}`);
  }
  return Object.fromEntries(pairs.map(([name, value]) => [name, decode(value)]));
}

function parseLogin(credentials: string | undefined): Pick<Address, 'username' | 'password'> {
  const [username, ...password] = credentials?.split(':') ?? [];
  return { username: decode(username), password: decode(password.join(':')) };
}

function parseDatabase(...given: (string | undefined)[]): number | undefined {
  const named = given.filter(Boolean) as string[];
  if (!named.every((text) => /^\d{1,9}$/.test(text))) throw malformed('has a database that is not a number');
  if (new Set(named.map(Number)).size > 1) throw malformed('names two databases');
  return named.length > 0 ? Number(named[0]) : undefined;
}

export function parseAddress(url: string): Address {
  const [, login, socket, socketQuery] = SOCKET.exec(url.trim()) ?? [];
  if (socket) {
    return {
      endpoints: [],
      path: decode(socket),
      tls: false,
      ...parseLogin(login),
      db: parseDatabase(parseQuery(socketQuery, ['db']).db),
    };
  }

  const [, tls, isSentinel, credentials, hosts, path = '', query] = ADDRESS.exec(url.trim()) ?? [];
  if (!hosts) throw malformed('is not valid');
  const segments = path.split('/').filter(Boolean);
  const name = isSentinel ? decode(segments.shift()) : undefined;
  if (isSentinel && !name) throw malformed("lacks the name of the Sentinels' primary");
  const { db, family, sentinelUsername, sentinelPassword } = parseQuery(query, [
    'db',
    'family',
    ...(name ? SENTINEL_PARAMETERS : []),
  ]);
  if (!/^[046]$/.test(family ?? '0')) throw malformed('has a family other than 0, 4 or 6');
  return {
    endpoints: hosts.split(',').map((host) => parseEndpoint(host, name ? 26_379 : 6379)),
    ...parseLogin(credentials),
    tls: tls === 's',
    db: parseDatabase(segments.join('/'), db),
    family: family === undefined ? undefined : Number(family),
    sentinel: name ? { name, username: sentinelUsername, password: sentinelPassword } : undefined,
  };
}

export function describeAddress({ endpoints, path }: Pick<Address, 'endpoints' | 'path'>): string {
  return (
    path ?? endpoints.map(({ host, port }) => `${host.includes(':') ? `[${host}]` : host}:${port}`).join(',')
  );
}

/** For text that may repeat the command line, such as a usage error. */
export function hideCredentials(text: string): string {
  return text.replace(/(:\/\/).*@/g, '$1***@').replace(/(password=)[^&\s']*/gi, '$1***');
}

/** What a usage error repeats was not understood, so any part of it that could be a secret goes. */
export function hideArguments(usageError: string): string {
  return usageError
    .replace(/(unknown option '(?:--[^=']*=|-[^-']))[^]+'/, "$1***'")
    .replace(/'[^' ]*:[^ ]*@/g, "'***@");
}

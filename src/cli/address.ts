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

// Not `new URL`: it cannot take a list of Sentinels, and misreads a password with a # or / as a host.
const ADDRESS = /^(?:redis|valkey)(s?)(\+sentinel)?:\/\/(?:(.*)@)?([^/?@]+)(?:\/([^?@]*))?(?:\?([^@]*))?$/s;
const SOCKET = /^(?:(?:redis|valkey)\+)?unix:\/\/(?:(.*)@)?(\/[^?@]+)(?:\?([^@]*))?$/s;
const ENDPOINT = /^(?:\[([\da-f:.]+)\]|([\w.-]+))(?::(\d{1,5}))?$/i;
const REDIS_PORT = 6379;
const SENTINEL_PORT = 26_379;
const SENTINEL_PARAMETERS = ['sentinelUsername', 'sentinelPassword'];

/** The error for a bad Redis URL. It never quotes the URL, which may have a password in it. */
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
  const [, ipv6, name, portText] = ENDPOINT.exec(text) ?? [];
  const host = name ?? ipv6;
  const port = portText === undefined ? defaultPort : Number(portText);
  if (!host || port < 1 || port > 65_535) throw malformed('has a bad host or port');
  return { host, port };
}

/** Reads a URL's query, and refuses any parameter that is not `known`. URLSearchParams would turn a + into a space. */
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

/** Reads the database number. A URL may give it in the path, in the query, or in both if they agree. */
function parseDatabase(...given: (string | undefined)[]): number | undefined {
  const named = given.filter(Boolean) as string[];
  if (!named.every((text) => /^\d{1,9}$/.test(text))) throw malformed('has a database that is not a number');
  if (new Set(named.map(Number)).size > 1) throw malformed('names two databases');
  return named.length > 0 ? Number(named[0]) : undefined;
}

function parseSocketAddress([, login, path, query]: RegExpExecArray): Address {
  return {
    endpoints: [],
    path: decode(path),
    tls: false,
    ...parseLogin(login),
    db: parseDatabase(parseQuery(query, ['db']).db),
  };
}

export function parseAddress(url: string): Address {
  const socket = SOCKET.exec(url.trim());
  if (socket) return parseSocketAddress(socket);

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
    endpoints: hosts.split(',').map((host) => parseEndpoint(host, name ? SENTINEL_PORT : REDIS_PORT)),
    ...parseLogin(credentials),
    tls: tls === 's',
    db: parseDatabase(segments.join('/'), db),
    family: family === undefined ? undefined : Number(family),
    sentinel: name ? { name, username: sentinelUsername, password: sentinelPassword } : undefined,
  };
}

function describeEndpoint({ host, port }: Endpoint): string {
  const isIpv6 = host.includes(':');
  return isIpv6 ? `[${host}]:${port}` : `${host}:${port}`;
}

export function describeAddress({ endpoints, path }: Pick<Address, 'endpoints' | 'path'>): string {
  return path ?? endpoints.map(describeEndpoint).join(',');
}

/**
 * Masks the logins and passwords of any URLs in `text`. Use it on text that may quote the command line, such as a usage
 * error.
 */
export function hideCredentials(text: string): string {
  return text.replace(/(:\/\/).*@/g, '$1***@').replace(/(password=)[^&\s']*/gi, '$1***');
}

/**
 * A usage error repeats an argument that was not understood, which may be a secret. This hides the value of an unknown
 * option, and whatever looks like `user:password@`.
 */
export function hideArguments(usageError: string): string {
  return usageError
    .replace(/(unknown option '(?:--[^=']*=|-[^-']))[^]+'/, "$1***'")
    .replace(/'[^' ]*:[^ ]*@/g, "'***@");
}

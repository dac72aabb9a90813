// The token goes in a header that only this site's scripts can set, so there is no cookie to misuse.

const KEY = "ballast-token";

export class SignedOut extends Error {}

export const signIn = (token) => localStorage.setItem(KEY, token);
export const signOut = () => localStorage.removeItem(KEY);

export async function get(path, query) {
  const token = localStorage.getItem(KEY);
  if (!token || /[^!-~]/.test(token)) throw new SignedOut(token ? "that is not a token" : "");
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    headers: { Authorization: `Bearer ${token}` },
    signal: AbortSignal.timeout(10000),
  }).catch(() => {
    throw new Error("Cannot reach the coordinator, so this page may be out of date. Training goes on without it.");
  });
  if (response.ok) return response.json();
  const Kind = response.status === 401 || response.status === 403 ? SignedOut : Error;
  throw new Kind(await response.text());
}
